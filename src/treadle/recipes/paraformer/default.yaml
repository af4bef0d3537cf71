# Generated speech or, with data.train, your own. See docs/paraformer.md.
build: treadle.recipes.paraformer.build
predict: treadle.recipes.paraformer.predict.predict
exporters: {funasr: treadle.recipes.paraformer.funasr.export}
