"""The layers of the forks for text recognition: crnn.caffe, caffe_ocr, CTPN and their relatives."""
