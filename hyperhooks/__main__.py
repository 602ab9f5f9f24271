import sys

from hyperhooks.cli import main

sys.exit(main())
