import sys

sys.path.insert(0, "caffe/python")
import caffe

net = caffe.Net("deploy.prototxt", "digits_iter_500.caffemodel", caffe.TEST)
image = caffe.io.load_image(sys.argv[1], color=False)
net.blobs["data"].data[0] = image.transpose(2, 0, 1)
print("The digit is", net.forward()["prob"].argmax())
