from qexport.cli.app import main

main()
