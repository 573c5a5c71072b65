import sys

import cv2

net = cv2.dnn.readNetFromCaffe("deploy.prototxt", "digits_iter_500.caffemodel")
image = cv2.imread(sys.argv[1], cv2.IMREAD_GRAYSCALE)
net.setInput(cv2.dnn.blobFromImage(image, 1 / 256, (28, 28)))
print("The digit is", net.forward().argmax())
