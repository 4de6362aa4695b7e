from hal._cli import run_as_program

run_as_program()
