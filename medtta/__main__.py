from medtta.cli import main

main()
