from mwi.cli import main

raise SystemExit(main())
