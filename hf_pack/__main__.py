from hf_pack.cli import main

main()
