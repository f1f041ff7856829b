from dist_dro.cli import main

main()
