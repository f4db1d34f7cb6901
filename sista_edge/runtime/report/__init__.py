"""Visual output: charts, contact sheets, confusion matrices and report.html."""
