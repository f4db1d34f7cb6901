"""One thin runner per backend, batch prediction, and the tables and annotated copies that it writes."""
