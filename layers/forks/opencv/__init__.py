"""What OpenCV 4 accepts in a prototxt, and Caffe does not.

None of these layers is registered. Only a net that is built for prediction gets them.
"""
