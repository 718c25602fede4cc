from aegis_migrate.cli import main

main()
