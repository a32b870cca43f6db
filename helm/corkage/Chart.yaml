apiVersion: v2
name: corkage
description: A KServe model server for OpenVINO and ONNX Runtime that takes OVMS's flags and config
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.25.0-0"
