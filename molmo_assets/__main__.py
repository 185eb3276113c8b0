from molmo_assets.cli import main

main()
