import sys

from ckptkeeper.cli import main

sys.exit(main())
