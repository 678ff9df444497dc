# FGVC Aircraft, for which the PAC-FNO paper's Table 10 has the settings of Food-101.
base: pacfno-food
