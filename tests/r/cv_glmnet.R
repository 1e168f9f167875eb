# Writes cv_glmnet.json to the working directory.
# Usage: Rscript cv_glmnet.R (requires glmnet and jsonlite).
#
# Each case names the columns of MASS::birthwt that it uses. `lambda` is given, so that every fold
# has the same penalty per unit of weight.

library(glmnet)
glmnet.control(fdev = 0, devmax = 1)
data <- MASS::birthwt
row_indices <- seq_len(nrow(data)) - 1

fit_case <- function(family, response, l1_ratio = 1, standardize = TRUE, fold_count = 5,
                     has_weights = FALSE, has_offset = FALSE, max_lambda = 0.2) {
  columns <- setdiff(c("age", "lwt", "smoke", "ptl", "ht", "ui", "ftv"), response)
  lambda <- max_lambda * 0.5^(0:7)
  fit <- suppressWarnings(cv.glmnet(
    as.matrix(data[columns]), data[[response]],
    family = family, alpha = l1_ratio, lambda = lambda, standardize = standardize,
    weights = if (has_weights) 0.5 + row_indices %% 4, offset = if (has_offset) data$race / 4,
    foldid = row_indices %% fold_count + 1, type.measure = "deviance", thresh = 1e-20, maxit = 1e8
  ))
  coef <- coef(fit, s = lambda[8])
  list(
    family = family, response = response, columns = columns, l1_ratio = l1_ratio,
    standardize = standardize, fold_count = fold_count, has_weights = has_weights,
    has_offset = has_offset, lambda = lambda, cvm = fit$cvm, cvsd = fit$cvsd,
    min_index = fit$index[1] - 1, one_se_index = fit$index[2] - 1,
    last_coef = if (is.list(coef)) t(sapply(coef, as.numeric))[, -1] else as.numeric(coef)[-1]
  )
}

jsonlite::write_json(
  list(
    tool = paste("R", getRversion(), "glmnet", packageVersion("glmnet")),
    cases = list(
      lasso = fit_case("binomial", "low"),
      unstandardized = fit_case("binomial", "low", standardize = FALSE),
      weighted_elastic_net = fit_case("binomial", "low", 0.4, has_weights = TRUE, has_offset = TRUE),
      tiny_folds = fit_case("binomial", "low", fold_count = 70),
      multinomial = fit_case("multinomial", "race"),
      poisson = fit_case("poisson", "ftv", has_weights = TRUE, has_offset = TRUE),
      gaussian = fit_case("gaussian", "bwt", max_lambda = 200)
    )
  ),
  "cv_glmnet.json", digits = 12, auto_unbox = TRUE
)
