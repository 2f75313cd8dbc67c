from nestguard.cli.main import main

main()
