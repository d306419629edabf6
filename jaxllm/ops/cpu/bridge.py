def self_check():
    raise RuntimeError("not built")
