"""`m3pl.fit`: encode the photos once, compare methods on them, and make the winner ready to deploy."""
