import sys

from instep._cli import main

sys.exit(main())
