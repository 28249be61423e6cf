from gpumetrics.cli.main import main

main()
