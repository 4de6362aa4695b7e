import sys

from hal_conformance._cli import main

sys.exit(main())
