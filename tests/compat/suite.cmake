flashgen_test(stored_pack LABELS gpu ARGUMENTS "${fixtures}/v1.launches.fgpack")
