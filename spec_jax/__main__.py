import sys

from spec_jax.cli.main import main

sys.exit(main())
