from sista_edge.cli import main

main()
