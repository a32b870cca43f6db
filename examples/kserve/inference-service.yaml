# Serves the model in the folder `iris` of the volume claim `models`.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
spec:
  predictor:
    model:
      runtime: corkage
      modelFormat: {name: onnx}
      protocolVersion: v2
      storageUri: pvc://models/iris
