from colibri_client.cli.main import main

main()
