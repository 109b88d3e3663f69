from fewshift.cli.main import main

main()
