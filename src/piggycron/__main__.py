from ._cli.commands import main

main(prog_name="piggycron")
