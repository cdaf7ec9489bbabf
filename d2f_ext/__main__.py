import sys

from d2f_ext.cli import main

sys.exit(main())
