"""`python -m paceline`, which is the `paceline` command."""

from paceline.cli.main import main

raise SystemExit(main())
