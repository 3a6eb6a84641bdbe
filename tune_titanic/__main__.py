from tune_titanic.cli.app import main

main()
