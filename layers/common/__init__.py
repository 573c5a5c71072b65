"""General-purpose layers, such as InnerProduct, Dropout, Eltwise and Softmax."""
