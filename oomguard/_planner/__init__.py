"""Choose the next plan from what failed and what fitted. Pure logic: no tensor comes here."""
