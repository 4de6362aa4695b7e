import sys

from hal._cli import main

sys.exit(main())
