from shmemdoctor.cli import main

main()
