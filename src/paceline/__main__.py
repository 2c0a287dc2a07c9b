from paceline.cli.main import main

raise SystemExit(main())
