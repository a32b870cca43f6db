from corkage.cli.main import main

raise SystemExit(main())
