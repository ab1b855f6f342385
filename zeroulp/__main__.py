from zeroulp.cli import main

main()
