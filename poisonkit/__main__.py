from poisonkit.cli.main import main

main()
