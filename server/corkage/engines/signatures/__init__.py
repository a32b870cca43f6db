"""The signatures of TensorFlow's formats, of which OpenVINO heeds only a part."""
