from scanfuse.cli import main

main()
