// Stands in for the source of the program `convert_mnist_data`.
