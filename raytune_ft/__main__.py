from raytune_ft.cli.main import main

main()
