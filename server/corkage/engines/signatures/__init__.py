"""The signatures of TensorFlow's formats, which OpenVINO supports only in part."""
