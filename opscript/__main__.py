from opscript.cli import main

main(prog_name="opscript")
