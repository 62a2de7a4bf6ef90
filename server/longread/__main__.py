from longread.cli import main

raise SystemExit(main())
