"""Who is who: the federation's certificate authority, and the files that prove an identity."""
