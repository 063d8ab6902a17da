import sys

from instep._cli.main import main

sys.exit(main())
