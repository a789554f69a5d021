flashgen_test(shares SOURCE sm90/test_shares.c LABELS emulated gpu)
