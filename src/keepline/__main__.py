from keepline.cli import main

raise SystemExit(main())
