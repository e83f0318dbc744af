from offrl_cli.main import main

main(prog_name="offrl")
