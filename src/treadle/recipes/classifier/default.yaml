# Tables and images. The model and the training settings follow from the data: see docs/classifier.md.
build: treadle.recipes.classifier.build
predict: treadle.recipes.classifier.predict.predict
